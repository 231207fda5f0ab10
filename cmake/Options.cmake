# The compiler options of every target of this project.
function(norma_set_options target)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  set(warnings -Wall -Wextra -Wpedantic -Wno-missing-field-initializers $<$<BOOL:${NORMA_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
  if(NORMA_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-fno-omit-frame-pointer>")
    target_link_options(${target} PRIVATE ${sanitizers})
  endif()
endfunction()

# A program that finds the library from a moved install prefix too.
function(norma_add_program target)
  add_executable(${target} ${ARGN})
  norma_set_options(${target})
  target_link_libraries(${target} PRIVATE norma::norma fmt::fmt)
  file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(${target} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
    INSTALL_RPATH $ORIGIN/${to_library})
endfunction()
