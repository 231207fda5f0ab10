# The planners are plain C++, so the tests and `norma-bench --explain` have them in a build without CUDA too.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(norma_plans STATIC EXCLUDE_FROM_ALL ${sources})
norma_set_options(norma_plans)
norma_hide_symbols(norma_plans)
target_include_directories(norma_plans PRIVATE ${PROJECT_SOURCE_DIR}/core/include)
