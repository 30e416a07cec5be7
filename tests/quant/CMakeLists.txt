octile_test(quant octile_targets)
