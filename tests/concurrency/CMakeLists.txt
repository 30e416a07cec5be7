# All that shares memory between threads, in one program that ThreadSanitizer's build can afford.
octile_test(concurrency octile_engine octile_data)
target_sources(concurrency_test PRIVATE ../engine/session/networks.cpp)
