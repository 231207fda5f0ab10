# Keeps a parent project's settings from breaking Norma. The variables change for Norma's folders alone.

# With no build type, nothing would be optimised.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
  string(APPEND CMAKE_CXX_FLAGS " ${CMAKE_CXX_FLAGS_RELEASE}")
  string(APPEND CMAKE_CUDA_FLAGS " ${CMAKE_CUDA_FLAGS_RELEASE}")
endif()
# Norma chooses which of its files are compiled together.
set(CMAKE_UNITY_BUILD OFF)
# The norms rely on NaN, and on the order of their sums.
get_directory_property(inherited_options COMPILE_OPTIONS)
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
if("${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${build_type}} ${inherited_options}" MATCHES "fast|-math")
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math>)
endif()
