# Fails if one of LIBRARIES exports a symbol outside the namespace norma. Such a copy of fmt's or CUDA's code could take
# the place of a program's own. NM is the program nm.
foreach(library IN LISTS LIBRARIES)
  execute_process(COMMAND ${NM} --dynamic --defined-only --demangle ${library}
                  OUTPUT_VARIABLE exports COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX REPLACE "[0-9a-f]+ [A-Za-z] ([a-z ]+ for )?norma::[^\n]+\n" "" foreign "${exports}")
  if(NOT exports OR foreign)
    message(SEND_ERROR "${library} needs to export names in norma and no others, but has these others:\n${foreign}")
  endif()
endforeach()
