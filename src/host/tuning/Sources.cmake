target_sources(rlx_core PRIVATE host/tuning/file.c host/tuning/calls.c host/tuning/predict.c host/tuning/tuning.c)
