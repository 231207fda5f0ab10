find_path(NORMA_CLI11_INCLUDE CLI/CLI.hpp REQUIRED)

if(NOT TARGET norma_example_models)
  add_subdirectory(${PROJECT_SOURCE_DIR}/examples/apps/models models)
endif()

norma_add_program(norma-bench main.cpp
  cases.cpp cpu_clock.cpp explain.cpp forms.cpp ops.cpp passes.cpp real_size.cpp scaling.cpp step.cpp)
target_include_directories(norma-bench SYSTEM PRIVATE ${NORMA_CLI11_INCLUDE})
target_link_libraries(norma-bench PRIVATE norma_checks norma_plans norma_example_models)
norma_join_sources(norma-bench)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)  # CLI11 takes long to optimise
install(TARGETS norma-bench)

if(NORMA_HAS_CUDA)
  add_library(norma_bench_cuda OBJECT gpu_clock.cu)
  norma_set_cuda_options(norma_bench_cuda)
  target_sources(norma-bench PRIVATE tune.cpp $<TARGET_OBJECTS:norma_bench_cuda>)
endif()

add_test(NAME bench COMMAND norma-bench ${CMAKE_CURRENT_SOURCE_DIR}/smoke.csv --device cpu)
set_tests_properties(bench PROPERTIES PASS_REGULAR_EXPRESSION "weight_norm,16x8x4,1,f32,norma,[0-9.]+,[0-9.]+,\n"
                                      FAIL_REGULAR_EXPRESSION "wrong|norma-bench:")

add_test(NAME bench-explain COMMAND norma-bench ${CMAKE_CURRENT_SOURCE_DIR}/cases.csv --explain --device cpu)
set_tests_properties(bench-explain PROPERTIES FAIL_REGULAR_EXPRESSION "norma-bench:" PASS_REGULAR_EXPRESSION
  "rms_norm,512x262144,,bf16\n  forward: rows, strategy multi_block.*\n  backward: columns, strategy ")

add_test(NAME bench-step COMMAND norma-bench step --device cpu)
set_tests_properties(bench-step PROPERTIES PASS_REGULAR_EXPRESSION "cpu eager f32 [0-9]+ us\n")
