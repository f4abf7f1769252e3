/* What a stand-in GPU draws. The libraries and the tests' truth share this one integral. */
#include <math.h>
#include <time.h>

#include "state.h"

double standin_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static double drawn(const Gpu *gpu, double load) {
    if (gpu->ceiling_mhz) load *= gpu->ceiling_mhz / TOP_MHZ;
    if (gpu->board_cap) load = fmin(load, gpu->board_cap);
    return gpu->cap ? fmin(load, gpu->cap) : load;
}

double standin_watts(const Gpu *gpu, double now) {
    int high = fmod(now - gpu->since + gpu->phase, gpu->period) < gpu->period / 2;
    return drawn(gpu, high ? gpu->high : gpu->low);
}

static double high_seconds(const Gpu *gpu, double seconds) {
    double half = gpu->period / 2;
    return floor(seconds / gpu->period) * half + fmin(fmod(seconds, gpu->period), half);
}

double standin_joules(const Gpu *gpu, double now) {
    double seconds = now - gpu->since;
    double high = high_seconds(gpu, seconds + gpu->phase) - high_seconds(gpu, gpu->phase);
    return gpu->joules + high * drawn(gpu, gpu->high) + (seconds - high) * drawn(gpu, gpu->low);
}

static double ticked(const Gpu *gpu, double now) {
    double tick = gpu->tick ? floor(now / gpu->tick) * gpu->tick : now;
    return tick < gpu->since ? gpu->latched : standin_joules(gpu, tick);
}

double standin_counter(const Gpu *gpu, double now) {
    if (gpu->frozen) return gpu->frozen_joules;
    return fmax(0, gpu->counter_offset + gpu->counter_scale * ticked(gpu, now));
}

/* Call before changing anything that the draw depends on. */
void standin_settle(Gpu *gpu, double now) {
    gpu->latched = ticked(gpu, now);
    gpu->joules = standin_joules(gpu, now);
    gpu->phase = fmod(now - gpu->since + gpu->phase, gpu->period);
    gpu->since = now;
}
