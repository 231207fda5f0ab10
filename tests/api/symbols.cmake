# Compares what the libraries NORMA and DISTRIBUTED export with the lists in this folder. NM is the program nm.
#
# A library must export every symbol of its public list. It may also export those of internal.txt, some of which exist
# only in a build with CUDA. Any other symbol is an error, unless it is a weak one in the namespace norma. Those are
# copies of what the headers define, such as the vtable of a class whose methods are all inline, and they come and go
# with the compiler and the optimisation level.
cmake_minimum_required(VERSION 3.22)

# Sets `out` to the library's lines of "TYPE name", in a spelling that GNU's nm and LLVM's share.
function(read_exports library out)
  execute_process(COMMAND ${NM} --dynamic --defined-only --demangle ${library}
                  OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE " >" ">" text "${text}")
  string(REPLACE "[abi:cxx11]" "" text "${text}")
  string(REPLACE "__cxx11::" "" text "${text}")
  string(REGEX REPLACE "basic_(string|string_view)<char, std::char_traits<char>(, std::allocator<char>)?>" "\\1"
         text "${text}")
  string(REGEX REPLACE ", std::allocator<[^<>]*>" "" text "${text}")
  string(REGEX MATCHALL " [A-Za-z] [^\n]+" lines "${text}")
  list(TRANSFORM lines STRIP)
  set(${out} "${lines}" PARENT_SCOPE)
endfunction()

function(read_list name out)
  file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/${name} symbols REGEX "^[^#]")
  set(${out} "${symbols}" PARENT_SCOPE)
endfunction()

# Fails the test if there are any `symbols`, which it prints as the lists spell them.
function(report symbols problem advice)
  if(symbols)
    list(REMOVE_DUPLICATES symbols)
    list(JOIN symbols "\n" lines)
    message(NOTICE "${problem}:\n${lines}\n")
    message(SEND_ERROR "${advice}")
  endif()
endfunction()

function(check library name)
  read_exports(${library} exports)
  read_list(${name}.txt public)
  read_list(internal.txt internal)
  set(missing "${public}")
  set(extra "")
  foreach(line IN LISTS exports)
    string(SUBSTRING "${line}" 2 -1 symbol)
    if(symbol IN_LIST public)
      list(REMOVE_ITEM missing "${symbol}")
    elseif(NOT symbol IN_LIST internal AND NOT line MATCHES "^[VWu] ([a-z ]+ for )?norma::")
      list(APPEND extra "${symbol}")
    endif()
  endforeach()
  report("${missing}" "${name} lacks these public symbols"
    "Programs may need them, so restore each one or its NORMA_API. Delete a line of tests/api/${name}.txt only if no \
release has had it.")
  report("${extra}" "${name} exports these symbols, which no list has"
    "Copy each line to tests/api/${name}.txt if it is new public API, or to tests/api/internal.txt if only \
libnorma-distributed or the tests use it. Otherwise, do not export it.")
endfunction()

check(${NORMA} libnorma)
if(DISTRIBUTED)
  check(${DISTRIBUTED} libnorma-distributed)
endif()
