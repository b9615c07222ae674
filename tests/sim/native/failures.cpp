#include "failures.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>

namespace sim {

void fail(const std::string& message) {
    std::fprintf(stderr, "simulator: %s\n", message.c_str());
    crash(SIGABRT);
}

void unmodelled(const char* what) { fail(std::string(what) + " is not modelled"); }

void crash(int signal) {
    prctl(PR_SET_DUMPABLE, 0);
    std::signal(signal, SIG_DFL);
    std::raise(signal);
    _exit(128 + signal);
}

void stay_hung() {
    constexpr int naps_per_second = 200;
    static std::atomic<int> naps;
    if (++naps > 600 * naps_per_second) fail("nothing ended a hung process");
    usleep(1'000'000 / naps_per_second);
}

}  // namespace sim
