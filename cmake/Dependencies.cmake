find_package(fmt 9 QUIET)
find_package(hwy 1.0 QUIET)
if(NOT fmt_FOUND OR NOT hwy_FOUND)
  message(FATAL_ERROR "Norma needs fmt 9 or later (found: ${fmt_FOUND}) and Highway 1 (found: ${hwy_FOUND}). On Debian and "
                      "Ubuntu, install libfmt-dev and libhwy-dev.")
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(norma_blas INTERFACE)
if(SKBUILD)
  return()
endif()

find_path(NORMA_JSON_INCLUDE nlohmann/json.hpp REQUIRED)
find_library(NORMA_CBLAS_LIBRARY NAMES openblas cblas blas REQUIRED)
find_path(NORMA_CBLAS_INCLUDE cblas.h PATH_SUFFIXES openblas REQUIRED)
target_include_directories(norma_blas SYSTEM INTERFACE ${NORMA_CBLAS_INCLUDE})
target_link_libraries(norma_blas INTERFACE ${NORMA_CBLAS_LIBRARY})

# Not find_package(dnnl), which stops with an error where OpenCL's headers are missing.
find_library(NORMA_DNNL_LIBRARY dnnl)
find_path(NORMA_DNNL_INCLUDE dnnl.h)
if(NORMA_DNNL_LIBRARY AND NORMA_DNNL_INCLUDE)
  target_compile_definitions(norma_blas INTERFACE NORMA_HAS_DNNL)
  target_include_directories(norma_blas SYSTEM INTERFACE ${NORMA_DNNL_INCLUDE})
  target_link_libraries(norma_blas INTERFACE ${NORMA_DNNL_LIBRARY})
endif()
