find_package(ZLIB REQUIRED)
find_path(NORMA_CLI11_INCLUDE CLI/CLI.hpp REQUIRED)
find_path(NORMA_STB_INCLUDE stb_image_write.h PATH_SUFFIXES stb REQUIRED)
find_library(NORMA_STB_LIBRARY stb REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(norma_example_support STATIC ${support_sources})
norma_set_options(norma_example_support)
target_include_directories(norma_example_support SYSTEM PUBLIC ${NORMA_CLI11_INCLUDE} ${NORMA_STB_INCLUDE})
target_link_libraries(norma_example_support PUBLIC norma::norma fmt::fmt ZLIB::ZLIB ${NORMA_STB_LIBRARY})

norma_add_program(norma-mlp mlp/main.cpp mlp/options.cpp)
target_link_libraries(norma-mlp PRIVATE norma_example_support)
install(TARGETS norma-mlp)
