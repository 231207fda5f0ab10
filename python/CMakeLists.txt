# The binaries of the package norma_torch. pip builds them, through the pyproject.toml at the root.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(OUTPUT_VARIABLE torch_folder COMMAND ${Python_EXECUTABLE} -c
  "import importlib.util as u; s = u.find_spec('torch'); print(s.submodule_search_locations[0] if s else '', end='')")
find_path(torch_include torch/csrc/stable/c/shim.h HINTS ${torch_folder}/include NO_CACHE)
find_library(torch_library torch_cpu HINTS ${torch_folder}/lib NO_CACHE)
if(NOT torch_include OR NOT torch_library)
  message(FATAL_ERROR "norma_torch: ${Python_EXECUTABLE} has no PyTorch with a stable ABI, but needs 2.10 or later")
endif()

add_library(norma_torch MODULE operators.cpp tensors.cpp)
norma_set_options(norma_torch)
norma_hide_symbols(norma_torch)
norma_join_sources(norma_torch)
target_include_directories(norma_torch SYSTEM PRIVATE ${torch_include})
target_compile_definitions(norma_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000
  NORMA_HAS_CUDA=$<BOOL:${NORMA_HAS_CUDA}>)
# As flags, so that CMake does not weigh PyTorch's libgomp against the compiler's.
cmake_path(GET torch_library PARENT_PATH torch_libraries)
target_link_libraries(norma_torch PRIVATE norma "-L${torch_libraries}" -ltorch_cpu OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

# The libraries that Norma needs lie beside it. PyTorch has loaded its own, OpenMP's among them, before the import.
# This libnorma has no matrix products, so it has another name.
set_target_properties(norma PROPERTIES OUTPUT_NAME norma_kernels)
target_link_options(norma PRIVATE LINKER:--no-undefined)
set_target_properties(norma norma_torch PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS norma norma_torch LIBRARY DESTINATION norma_torch COMPONENT python)
foreach(library fmt::fmt hwy::hwy)
  get_target_property(type ${library} TYPE)
  if(type STREQUAL SHARED_LIBRARY)
    install(CODE "file(REAL_PATH $<TARGET_FILE:${library}> source)
                  file(COPY_FILE \${source} \${CMAKE_INSTALL_PREFIX}/norma_torch/$<TARGET_SONAME_FILE_NAME:${library}>)"
            COMPONENT python)
  endif()
endforeach()
