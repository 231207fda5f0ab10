# The binaries of the package norma_torch. pip builds them, through the pyproject.toml at the root.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
# The module works only with the PyTorch that it is built with, so the environment's comes before the one that pip has
# fetched for an isolated build.
execute_process(OUTPUT_VARIABLE torch COMMAND ${Python_EXECUTABLE} -c "
import importlib.metadata as m, sys, sysconfig
torch = next(iter(m.distributions(name='torch', path=[sysconfig.get_path('platlib'), *sys.path])))
print(torch.locate_file('torch'), torch.version.split('+')[0], sep=';', end='')" COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT torch torch_folder torch_version)
if(torch_version VERSION_LESS 2.10)
  message(FATAL_ERROR "norma_torch: ${Python_EXECUTABLE} has PyTorch ${torch_version}, but needs 2.10 or later")
endif()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt ${torch_version})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt DESTINATION norma_torch COMPONENT python)

Python_add_library(norma_torch MODULE WITH_SOABI gradient.cpp module.cpp passes.cpp tensors.cpp)
set_target_properties(norma_torch PROPERTIES OUTPUT_NAME _C)
norma_set_options(norma_torch)
norma_hide_symbols(norma_torch)
norma_join_sources(norma_torch)
target_include_directories(norma_torch SYSTEM PRIVATE ${torch_folder}/include ${torch_folder}/include/torch/csrc/api/include)
target_compile_definitions(norma_torch PRIVATE NORMA_HAS_CUDA=$<BOOL:${NORMA_HAS_CUDA}>)
# As flags, so that CMake does not weigh PyTorch's libgomp against the compiler's.
target_link_libraries(norma_torch PRIVATE norma "-L${torch_folder}/lib" -ltorch_python -ltorch_cpu -lc10 OpenMP::OpenMP_CXX
  ${CMAKE_DL_LIBS})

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
