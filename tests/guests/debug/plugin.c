// A library for workers.c to load.
// cc: -O0 -shared -fPIC
__thread int plugin_calls = 100;

int plugin_work(int amount) {
    return plugin_calls += amount;
}
