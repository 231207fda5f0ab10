# Builds code as a reader of the manual would write it. tests/docs and tests/released share these functions.
include_guard()

# Builds the file `source` and adds the test `name`, which runs it in a folder of its own. A program that uses
# norma::distributed is left out of a build that lacks that library.
function(add_manual_program name source)
  set(libraries norma::norma doctest::doctest)
  set(environment "")
  file(READ ${source} text)
  if(text MATCHES "distributed::")
    if(NOT TARGET norma::distributed)
      return()
    endif()
    list(APPEND libraries norma::distributed)
    get_directory_property(environment DIRECTORY ${PROJECT_SOURCE_DIR}/tests/distributed DEFINITION environment)
  endif()
  add_executable(${name} ${source})
  norma_set_options(${name})
  target_link_libraries(${name} PRIVATE ${libraries})
  target_compile_options(${name} PRIVATE -O0)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name}-files)
  file(MAKE_DIRECTORY ${folder})
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${folder})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 300)
endfunction()

# Compiles the file `source`, which is never linked or run.
function(add_manual_fragments name source)
  add_library(${name} OBJECT ${source})
  norma_set_options(${name})
  target_link_libraries(${name} PRIVATE norma::norma)
  target_compile_options(${name} PRIVATE -O0 -Wno-unused)
endfunction()
