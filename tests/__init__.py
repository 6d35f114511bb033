import gc

# Importing torch and tracing graphs make millions of objects. By default Python looks for garbage
# after every few hundred, and so walks all of them again and again.
gc.set_threshold(20_000)
