# cuDNN is loaded at its first use, so a build needs only headers: its own, and those of its frontend.
find_path(NORMA_CUDNN_INCLUDE cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NORMA_CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR} ${NORMA_CUDNN_INCLUDE}/../lib)
find_path(NORMA_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h HINTS ${PROJECT_BINARY_DIR}/cudnn-frontend/include)

if(NORMA_CUDNN_INCLUDE)
  file(STRINGS ${NORMA_CUDNN_INCLUDE}/cudnn_version.h is_version_9 REGEX "define CUDNN_MAJOR 9")
endif()
if(NORMA_FOR_PYTORCH OR NOT is_version_9 OR NOT NORMA_CUDNN_LIBRARY OR NOT NORMA_CUDNN_FRONTEND_INCLUDE)
  message(STATUS "Norma: found no cuDNN 9 or no cudnn_frontend.h, so attention and convolutions do without cuDNN")
  target_sources(norma_cuda PRIVATE absent.cpp)
  return()
endif()

message(STATUS "Norma: attention and convolutions use cuDNN")
cmake_path(GET NORMA_CUDNN_LIBRARY PARENT_PATH folder)
add_library(norma_cudnn OBJECT attention.cpp convolution.cpp plan.cpp)
norma_set_cuda_options(norma_cudnn)
norma_join_sources(norma_cudnn)
# The frontend takes minutes to optimise, and little of it runs once a plan is built.
target_compile_options(norma_cudnn PRIVATE -O0)
target_include_directories(norma_cudnn SYSTEM PRIVATE ${NORMA_CUDNN_INCLUDE} ${NORMA_CUDNN_FRONTEND_INCLUDE})
target_compile_definitions(norma_cudnn PRIVATE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB
  NORMA_CUDNN_LIBRARY_DIR="${folder}" NORMA_TOOLKIT_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
target_link_libraries(norma_cudnn PRIVATE fmt::fmt)
target_sources(norma PRIVATE $<TARGET_OBJECTS:norma_cudnn>)
