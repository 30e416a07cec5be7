octile_test(data octile_data)
