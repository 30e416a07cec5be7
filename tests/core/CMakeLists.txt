octile_test(core octile_core)
