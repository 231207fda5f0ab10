if(TARGET norma::distributed)
  set(distributed -DDISTRIBUTED=$<TARGET_FILE:norma::distributed>)
endif()
add_test(NAME symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNORMA=$<TARGET_FILE:norma::norma> ${distributed}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/symbols.cmake)
