set(libraries $<TARGET_FILE:norma::norma>)
if(TARGET norma::distributed)
  list(APPEND libraries $<TARGET_FILE:norma::distributed>)
endif()
add_test(NAME symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DLIBRARIES=${libraries}"
  -P ${CMAKE_CURRENT_SOURCE_DIR}/symbols.cmake)
