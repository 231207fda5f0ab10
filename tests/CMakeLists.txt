find_package(doctest 2.4 REQUIRED)

# What the tests and the benchmark share: the reference, and the comparison with it.
add_library(norma_checks STATIC reference/norm.cpp support/norm_case.cpp support/norm_check.cpp)
norma_set_options(norma_checks)
target_link_libraries(norma_checks PUBLIC norma::norma fmt::fmt OpenMP::OpenMP_CXX)
if(NORMA_HAS_CUDA)
  target_compile_definitions(norma_checks PUBLIC NORMA_HAS_CUDA)
  target_link_libraries(norma_checks PUBLIC CUDA::cudart_static)
endif()

file(GLOB sources CONFIGURE_DEPENDS engine/*.cpp norms/*.cpp)
if(NORMA_HAS_CUDA)
  file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/*.cpp plan/*.cpp)
endif()
norma_add_program(norma-tests support/main.cpp support/guards.cpp support/kernel_call.cpp ${sources} ${gpu_sources})
target_link_libraries(norma-tests PRIVATE norma_checks doctest::doctest hwy::hwy)
# The tests' own code takes long to optimise and little to run.
target_compile_options(norma-tests PRIVATE -O0)
target_compile_definitions(norma-tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS NORMA_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
if(NORMA_EXAMPLES)
  file(GLOB example_sources CONFIGURE_DEPENDS data/*.cpp examples/*.cpp)
  target_sources(norma-tests PRIVATE ${example_sources})
  target_link_libraries(norma-tests PRIVATE norma_example_trainer norma_speech)
  add_dependencies(norma-tests ${NORMA_PROGRAMS})
endif()

# A suite whose tests were all skipped ends with status 77.
foreach(suite cpu cpu-batches gpu gpu-batches gpu-huge)
  add_test(NAME ${suite} COMMAND norma-tests --test-suite=${suite})
  set_tests_properties(${suite} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

add_subdirectory(bench)

if(NORMA_HAS_CUDA)
  add_subdirectory(trace)
  if(NORMA_EXAMPLES)
    add_test(NAME gpu-kernels-example COMMAND norma-kernels-example)
    set_tests_properties(gpu-kernels-example PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endif()

add_subdirectory(api)
add_subdirectory(distributed)
add_subdirectory(docs)
add_subdirectory(fuzz)
add_subdirectory(package)
add_subdirectory(released)
