# What the wheel carries beside its Python. A wheel holds no symbolic links, so each library goes in
# once, under its soname.

install(FILES $<TARGET_FILE:rlx> RENAME $<TARGET_SONAME_FILE_NAME:rlx>
        DESTINATION rlx/lib COMPONENT python)


install(FILES $<TARGET_FILE:rlx_nccl> RENAME $<TARGET_SONAME_FILE_NAME:rlx_nccl>
        DESTINATION rlx/lib/nccl COMPONENT python)
