find_package(ZLIB REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_path(NORMA_STB_INCLUDE stb_image.h PATH_SUFFIXES stb REQUIRED)
find_library(NORMA_STB_LIBRARY stb REQUIRED)
find_path(NORMA_UTF8PROC_INCLUDE utf8proc.h REQUIRED)
find_library(NORMA_UTF8PROC_LIBRARY utf8proc REQUIRED)
find_path(NORMA_EXIF_INCLUDE libexif/exif-data.h REQUIRED)
find_library(NORMA_EXIF_LIBRARY exif REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(norma_example_data STATIC ${sources})
norma_set_options(norma_example_data)
target_include_directories(norma_example_data SYSTEM
  PUBLIC ${NORMA_STB_INCLUDE}
  PRIVATE ${NORMA_UTF8PROC_INCLUDE} ${NORMA_EXIF_INCLUDE})
target_link_libraries(norma_example_data
  PUBLIC norma::norma fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB ${NORMA_STB_LIBRARY}
  PRIVATE OpenMP::OpenMP_CXX ${NORMA_UTF8PROC_LIBRARY} ${NORMA_EXIF_LIBRARY})
