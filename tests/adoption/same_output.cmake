# cmake -DFIRST=program -DSECOND=program -P same_output.cmake
execute_process(COMMAND ${FIRST} OUTPUT_VARIABLE first COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${SECOND} OUTPUT_VARIABLE second COMMAND_ERROR_IS_FATAL ANY)
if(first STREQUAL "" OR NOT first STREQUAL second)
  message(FATAL_ERROR "${FIRST} and ${SECOND} print different results")
endif()
if(NOT first MATCHES "^($ENV{LOWPREC_ISA})\n" AND NOT "$ENV{LOWPREC_ISA}" STREQUAL portable)
  message("skipped: this CPU lacks $ENV{LOWPREC_ISA}")
endif()
