/* plugin_host PLUGIN: loads, calls and closes it. The library's threads must keep their code. */
#include <dlfcn.h>

int main(int, char **argv)
{
    void *plugin = dlopen(argv[1], RTLD_NOW);
    if (plugin == nullptr || !reinterpret_cast<bool (*)()>(dlsym(plugin, "finish"))())
        return 1;
    void *library_code = dlsym(plugin, "ferry_version");
    dlclose(plugin);
    Dl_info mapped;
    return dladdr(library_code, &mapped) != 0 ? 0 : 1;
}
