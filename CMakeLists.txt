cmake_minimum_required(VERSION 3.22)
project(norma VERSION 0.1.0 LANGUAGES CXX)

# pip sets SKBUILD. It builds the package for PyTorch, whose libnorma lacks the parts that need other libraries.
if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  set(NORMA_FOR_PYTORCH ON)
  set(NORMA_DISTRIBUTED OFF)
  set(NORMA_TESTS OFF)
  set(NORMA_EXAMPLES OFF)
endif()

option(NORMA_CUDA "Build the CUDA back end if nvcc 12 or later is found" ON)
option(NORMA_DISTRIBUTED "Build norma::distributed if MPI is found" ON)
option(NORMA_TESTS "Build the tests and the benchmark" ${PROJECT_IS_TOP_LEVEL})
option(NORMA_EXAMPLES "Build the example programs" ${PROJECT_IS_TOP_LEVEL})
option(NORMA_NATIVE "Build for this machine alone: its instruction set, and CUDA only if it has a GPU" OFF)
option(NORMA_DRAFT_KERNELS "Compile the GPU's kernels quickly, to slow code, for a build that will not run them" OFF)
option(NORMA_WERROR "Treat warnings as errors" OFF)
option(NORMA_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Options.cmake)
include(cmake/Dependencies.cmake)
include(cmake/CpuKernels.cmake)
include(cmake/Cuda.cmake)
if(NOT PROJECT_IS_TOP_LEVEL)
  include(cmake/Subproject.cmake)
endif()

file(GLOB_RECURSE sources RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS core/*.cpp)
file(GLOB cold_sources RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS
  core/base/*.cpp core/capture/*.cpp core/composed/*.cpp core/io/*.cpp core/ops/attention/*.cpp core/optim/*.cpp
  layers/*.cpp)
list(APPEND cold_sources core/autograd/differences.cpp core/autograd/gradcheck.cpp core/norm/composed.cpp
  core/tensor/print.cpp)
list(REMOVE_ITEM sources ${cold_sources} ${NORMA_CPU_KERNEL_SOURCES} core/backend/no_cuda.cpp)
if(NORMA_FOR_PYTORCH)
  list(REMOVE_ITEM sources core/cpu/gemm.cpp)
  set_source_files_properties(core/cpu/no_blas.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # to be linted alone
  list(FILTER cold_sources EXCLUDE REGEX "^(core/io|core/optim|layers)/")
else()
  list(REMOVE_ITEM sources core/cpu/no_blas.cpp)
endif()

# A shared library keeps every dependency, CUDA too, out of its users' builds.
add_library(norma SHARED ${sources})
add_library(norma::norma ALIAS norma)
norma_set_library_options(norma)
norma_export_api(norma)
target_compile_features(norma PUBLIC cxx_std_20)
target_include_directories(norma PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/core/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/layers/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(norma PRIVATE norma_blas)

norma_add_part(norma_cold ${cold_sources})
norma_optimise_lightly(norma_cold)
target_include_directories(norma_cold SYSTEM PRIVATE ${NORMA_JSON_INCLUDE})
norma_add_cpu_kernels()

add_subdirectory(cuda/norm/plan)
if(NORMA_HAS_CUDA)
  add_subdirectory(cuda)
else()
  norma_add_part(norma_no_cuda core/backend/no_cuda.cpp)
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

if(NORMA_FOR_PYTORCH)
  add_subdirectory(python)
  return()
endif()
set_target_properties(norma PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
include(cmake/Install.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Package.cmake)
endif()
