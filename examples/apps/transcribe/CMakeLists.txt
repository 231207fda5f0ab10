find_path(NORMA_SNDFILE_INCLUDE sndfile.h REQUIRED)
find_library(NORMA_SNDFILE_LIBRARY sndfile REQUIRED)
find_path(NORMA_SAMPLERATE_INCLUDE samplerate.h REQUIRED)
find_library(NORMA_SAMPLERATE_LIBRARY samplerate REQUIRED)
find_path(NORMA_MPG123_INCLUDE mpg123.h REQUIRED)
find_library(NORMA_MPG123_LIBRARY mpg123 REQUIRED)
find_path(NORMA_OGG_INCLUDE ogg/ogg.h REQUIRED)
find_library(NORMA_OGG_LIBRARY ogg REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

add_library(norma_speech STATIC audio.cpp audio_parts.cpp settings.cpp transcriber.cpp wav2vec2.cpp)
norma_set_options(norma_speech)
norma_join_sources(norma_speech)
norma_optimise_lightly(norma_speech)
target_include_directories(norma_speech SYSTEM
  PUBLIC ${NORMA_SNDFILE_INCLUDE} ${NORMA_SAMPLERATE_INCLUDE} PRIVATE ${NORMA_MPG123_INCLUDE} ${NORMA_OGG_INCLUDE})
target_link_libraries(norma_speech
  PUBLIC norma::norma fmt::fmt ${NORMA_SNDFILE_LIBRARY}
  PRIVATE nlohmann_json::nlohmann_json ${NORMA_SAMPLERATE_LIBRARY} ${NORMA_MPG123_LIBRARY} ${NORMA_OGG_LIBRARY})

norma_add_program(norma-transcribe main.cpp)
target_include_directories(norma-transcribe SYSTEM PRIVATE ${NORMA_CLI11_INCLUDE})
target_link_libraries(norma-transcribe PRIVATE norma_speech)
target_compile_options(norma-transcribe PRIVATE -O0)  # CLI11 takes long to optimise
install(TARGETS norma-transcribe)
