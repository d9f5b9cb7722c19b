// Runs kernels of the library named on the command line, for a client on another instruction set.
//
// A request is a Header, the call's words, a flag for each word that points into the memory, and that memory.
// The reply is the memory again, and an error message or zeros.

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    char kernel[64];
    int64_t threads, words, memory_size;
} Header;

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    const char *(*run)(const void *, int64_t, int) = dlsym(library, "run");
    for (Header header; fread(&header, sizeof header, 1, stdin);) {
        int64_t call[header.words], is_pointer[header.words];
        char *memory = aligned_alloc(64, header.memory_size);
        fread(call, sizeof call, 1, stdin);
        fread(is_pointer, sizeof is_pointer, 1, stdin);
        fread(memory, 1, header.memory_size, stdin);
        call[0] = (intptr_t)dlsym(library, header.kernel);
        for (int i = 0; i < header.words; i++) call[i] += is_pointer[i] * (intptr_t)memory;

        const char *error = run(call, sizeof call, header.threads);
        char message[256] = {0};
        snprintf(message, sizeof message, "%s", error ? error : "");
        fwrite(memory, 1, header.memory_size, stdout);
        fwrite(message, sizeof message, 1, stdout);
        fflush(stdout);
        free(memory);
    }
}
