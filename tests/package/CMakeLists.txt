# A user's project: no CUDA language, and no dependency but Norma.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES CXX)

find_package(norma REQUIRED)
add_executable(readme ${README_SOURCE})
target_link_libraries(readme PRIVATE norma::norma)
target_compile_options(readme PRIVATE -Wall -Wextra -Werror)
