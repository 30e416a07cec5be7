octile_test(cpu octile_cpu)
