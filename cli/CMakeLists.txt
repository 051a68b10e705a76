add_executable(tensorferry_cli convert.c info.c inspect.c load.c main.c output.c progress.c
               values.c verify.c)
target_link_libraries(tensorferry_cli PRIVATE ferry_bench)
set_target_properties(tensorferry_cli PROPERTIES OUTPUT_NAME tensorferry)
