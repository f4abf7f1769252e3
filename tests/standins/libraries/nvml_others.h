/* What Zeus and CodeCarbon call and greentrain does not, for the benchmarks that compare them. */

int nvmlShutdown(void) { CALL(0, 0, 0); return 0; }

int nvmlDeviceGetArchitecture(void *h, unsigned *out) { READ(h, out); *out = 7; return 0; }

int nvmlDeviceGetComputeMode(void *h, unsigned *out) { READ(h, out); *out = 0; return 0; }

int nvmlDeviceGetPersistenceMode(void *h, unsigned *out) { READ(h, out); *out = 1; return 0; }

int nvmlDeviceGetMemoryInfo(void *h, uint64_t *out) {
    READ(h, out);
    out[0] = 40ull << 30;
    out[1] = out[2] = out[0] / 2;
    return 0;
}
