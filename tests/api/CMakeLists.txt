if(TARGET norma::distributed)
  set(distributed -DDISTRIBUTED=$<TARGET_FILE:norma::distributed>)
endif()
add_test(NAME symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNORMA=$<TARGET_FILE:norma::norma> ${distributed}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/symbols.cmake)

add_test(NAME number-as-axis COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}/core/include
  ${CMAKE_CURRENT_SOURCE_DIR}/number_as_axis.cpp)
set_tests_properties(number-as-axis PROPERTIES
  PASS_REGULAR_EXPRESSION "warning: .*taken for an axis" FAIL_REGULAR_EXPRESSION "error: ")
