# However one of three ranks fails, the job ends with a non-zero status, and the cause is printed.
function(expect way outcome text)
  execute_process(COMMAND ${MPIEXEC} -n 3 ${PROGRAM} ${way} TIMEOUT 120
                  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT status MATCHES "^${outcome}$" OR NOT output MATCHES "${text}")
    message(SEND_ERROR "${way}: needs status ${outcome} and \"${text}\", but got ${status} and:\n${output}")
  endif()
endfunction()

set(failure "[1-9][0-9]*")
expect(none 0 "all steps are done")
expect(uncaught ${failure} "the planned error")
expect(caught-outside ${failure} "the planned error")
expect(caught-inside ${failure} "the planned error")
expect(exit ${failure} "rank 1 exits, but rank 0 needs it for DataParallel::backward")
expect(killed ${failure} "rank 1 is about to fail")
expect(others-busy ${failure} "the planned error")
expect(all-throw 3 "rank 0, which is slow, reports the planned error")

# This is how srun starts each of several tasks when it gives them no MPI.
execute_process(COMMAND ${CMAKE_COMMAND} -E env SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=0 ${PROGRAM} none
                RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
if(output MATCHES "all steps are done" OR NOT output MATCHES "got 3 processes, but MPI sees one")
  message(SEND_ERROR "srun without MPI: got ${status} and:\n${output}")
endif()
