octile_test(layers)
