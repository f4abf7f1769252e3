import atexit
import gc

# For the programs in here. Collecting torch's modules would take each most of a second at its exit.
atexit.register(gc.freeze)
