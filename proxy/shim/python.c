// Has Python run the hooks' sitecustomize, whatever its PYTHONPATH is, and also under -E and -I: a built-in
// module of that name is found before any file. This runs only while the interpreter starts.
#include <dlfcn.h>

#include "shim.h"

enum { FILE_INPUT = 257 };

// Only an extension can make a built-in module, so this one ends with the error that `site` passes over.
static const char CODE[] = "import importlib.util, sys\n"
                           "name, folders = 'sitecustomize', folders.split(':')\n"
                           "sys.path[:] = folders + [each for each in sys.path if each not in folders]\n"
                           "spec = importlib.util.spec_from_file_location(name, f'{folders[0]}/{name}.py')\n"
                           "sys.modules[name] = importlib.util.module_from_spec(spec)\n"
                           "spec.loader.exec_module(sys.modules[name])\n"
                           "raise ImportError(name=name)\n";

static void *run_sitecustomize(void) {
    void *(*new_dict)(void) = dlsym(RTLD_DEFAULT, "PyDict_New");
    void *(*decode)(const char *) = dlsym(RTLD_DEFAULT, "PyUnicode_DecodeFSDefault");
    int (*set)(void *, const char *, void *) = dlsym(RTLD_DEFAULT, "PyDict_SetItemString");
    void *(*run)(const char *, int, void *, void *, void *) = dlsym(RTLD_DEFAULT, "PyRun_StringFlags");
    void *names = new_dict(), *folders = decode(mulligan_variable("MULLIGAN_PYTHONPATH"));
    if (!names || !folders || set(names, "folders", folders))
        return NULL;
    return run(CODE, FILE_INPUT, names, names, NULL);
}

__attribute__((constructor)) static void offer_sitecustomize(void) {
    if (!mulligan_variable("MULLIGAN_PYTHONPATH"))
        return;
    if (!dlsym(RTLD_DEFAULT, "Py_BytesMain")) { // which came with Python 3.8
        (void)dlerror();
        return;
    }
    int (*has_started)(void) = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    int (*offer)(const char *, void *(*)(void)) = dlsym(RTLD_DEFAULT, "PyImport_AppendInittab");
    if (has_started && offer && !has_started())
        offer("sitecustomize", run_sitecustomize);
}
