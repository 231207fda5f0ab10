cmake_minimum_required(VERSION 3.22)
project(norma VERSION 0.1.0 LANGUAGES CXX)

option(NORMA_CUDA "Build the CUDA back end if nvcc 12 or later is found" ON)
option(NORMA_DISTRIBUTED "Build norma::distributed if MPI is found" ON)
option(NORMA_TESTS "Build the tests and the benchmark" ${PROJECT_IS_TOP_LEVEL})
option(NORMA_EXAMPLES "Build the example programs" ${PROJECT_IS_TOP_LEVEL})
option(NORMA_WERROR "Treat warnings as errors" OFF)
option(NORMA_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Options.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
if(NOT PROJECT_IS_TOP_LEVEL)
  include(cmake/Subproject.cmake)
endif()

# A shared library keeps every dependency, CUDA too, out of its users' builds.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cpp layers/*.cpp)
add_library(norma SHARED ${sources})
add_library(norma::norma ALIAS norma)
norma_set_options(norma)
set_target_properties(norma PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_compile_features(norma PUBLIC cxx_std_20)
target_include_directories(norma PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/core/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/layers/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(norma SYSTEM PRIVATE ${NORMA_JSON_INCLUDE})
target_link_libraries(norma PRIVATE fmt::fmt hwy::hwy OpenMP::OpenMP_CXX norma_blas)
# No errno and no traps, so that loops vectorise. No implicit fused multiply-add, so that a - a stays zero.
target_compile_options(norma PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno -fno-trapping-math -ffp-contract=off -fno-semantic-interposition>)
# Here each formula stands alone, and most are polynomials.
set_source_files_properties(core/cpu/elementwise.cpp core/cpu/planes.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
# Processors with SSSE3 but no SSE4 take the scalar code, which saves a fifth of the build.
target_compile_definitions(norma PRIVATE HWY_DISABLED_TARGETS=HWY_SSSE3)
if(NORMA_SANITIZE)
  # With these checks, each inlined vector stays in memory, and the norms take gigabytes and many minutes to compile.
  set_source_files_properties(core/cpu/norm/rows.cpp core/cpu/norm/columns.cpp PROPERTIES COMPILE_OPTIONS
    "-fno-sanitize-address-use-after-scope;-fno-sanitize=null,alignment,pointer-overflow,object-size,vptr,bounds")
endif()

if(NORMA_HAS_CUDA)
  add_subdirectory(cuda)
  set_source_files_properties(core/backend/no_cuda.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
if(NORMA_DISTRIBUTED)
  add_subdirectory(distributed)
endif()
if(NORMA_EXAMPLES)
  add_subdirectory(examples)
endif()
if(NORMA_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/Install.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Package.cmake)
endif()
