file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(norma_example_models STATIC ${sources})
norma_set_options(norma_example_models)
target_link_libraries(norma_example_models PUBLIC norma::norma fmt::fmt)
