file(GLOB sources CONFIGURE_DEPENDS ops/*.cu runtime/*.cu runtime/*.cpp)
file(GLOB norm_sources CONFIGURE_DEPENDS norm/*.cu norm/columns/*.cu norm/rows/*.cu)

# The norms' kernels take long to compile, so each kind of block has a unit for each dtype.
function(add_norm_unit name header)
  list(JOIN ARGN ";\ntemplate struct " instances)
  file(CONFIGURE OUTPUT ${name}.cu
    CONTENT "#include \"cuda/norm/${header}\"\nnamespace norma::gpu {\ntemplate struct ${instances};\n}\n")
  set(norm_sources ${norm_sources} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu PARENT_SCOPE)
endfunction()
foreach(types BF16 F16 float double float,BF16 float,F16)
  string(REPLACE "," "_to_" name ${types})
  add_norm_unit(persistent_${name} rows/persistent_kernels.cuh PersistentKernels<${types}>)
  add_norm_unit(short_lived_${name} rows/kernels.cuh RowKernels<NormForward,${types}> RowKernels<NormBackward,${types}>)
  if(name STREQUAL types)
    add_norm_unit(columns_${name} columns/kernels.cuh ColumnKernels<${types},NormForward> ColumnKernels<${types},NormBackward>)
  endif()
endforeach()

add_library(norma_cuda OBJECT ${sources})
add_library(norma_cuda_norms OBJECT ${norm_sources})
foreach(target norma_cuda norma_cuda_norms)
  norma_set_cuda_options(${target})
  target_sources(norma PRIVATE $<TARGET_OBJECTS:${target}>)
endforeach()

norma_join_sources(norma_cuda)
file(GLOB kernel_sources CONFIGURE_DEPENDS */*.cu)
set_source_files_properties(${kernel_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(norma_cuda PRIVATE fmt::fmt)
target_compile_definitions(norma_cuda PRIVATE NORMA_TOOLKIT_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
# The static runtime loads the driver at its first call, so programs start on a machine without one.
target_link_libraries(norma PRIVATE norma_plans CUDA::cudart_static ${CMAKE_DL_LIBS})

# One dtype of the kernels whose code depends on the architecture. CI compiles these for the oldest and the newest GPU.
list(FILTER norm_sources INCLUDE REGEX "_BF16.cu$")
add_library(norma_cuda_sample OBJECT EXCLUDE_FROM_ALL ${norm_sources} ops/small_gemm.cu ops/softmax.cu ops/transpose.cu)
norma_set_cuda_options(norma_cuda_sample)
target_link_libraries(norma_cuda_sample PRIVATE fmt::fmt)

add_subdirectory(cudnn)
