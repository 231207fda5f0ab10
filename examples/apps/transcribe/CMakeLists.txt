add_library(norma_speech STATIC audio.cpp settings.cpp transcriber.cpp wav2vec2.cpp)
norma_set_options(norma_speech)
norma_join_sources(norma_speech)
norma_optimise_lightly(norma_speech)
target_link_libraries(norma_speech PUBLIC norma::norma fmt::fmt PkgConfig::NORMA_FFMPEG PRIVATE nlohmann_json::nlohmann_json)

norma_add_program(norma-transcribe main.cpp)
target_include_directories(norma-transcribe SYSTEM PRIVATE ${NORMA_CLI11_INCLUDE})
target_link_libraries(norma-transcribe PRIVATE norma_speech)
target_compile_options(norma-transcribe PRIVATE -O0)  # CLI11 takes long to optimise
install(TARGETS norma-transcribe)
