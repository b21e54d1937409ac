// Runs the loops' calls that builds.py sends, so that an emulator needs no Python.

#include <cstdio>

#include "exports.cpp"

template <class T>
bool receive(T* target, Index count) {
    return Index(std::fread(target, sizeof(T), count, stdin)) == count;
}

int main() {
    int (*const functions[])(const char*, int) = {fastmmd_configure,  fastmmd_pair_sum, fastmmd_conditioned,
                                                  fastmmd_matrix,     fastmmd_margins,  fastmmd_rates,
                                                  fastmmd_dependence, fastmmd_solve,    fastmmd_multiply,
                                                  fastmmd_product};
    struct {
        Index function, threads, argument_bytes, buffers;
    } header;
    while (receive(&header, 1)) {
        std::vector<Index> sent(header.argument_bytes / 8);
        receive(sent.data(), sent.size());
        std::vector<Index> arguments = sent;
        std::vector<std::vector<char>> buffers(header.buffers);
        for (auto& buffer : buffers) {
            Index place[2];  // its address in the sender, and its size
            receive(place, 2);
            buffer.resize(place[1]);
            receive(buffer.data(), place[1]);
            for (size_t word = 0; word < sent.size(); ++word)
                if (place[0] <= sent[word] && sent[word] < place[0] + place[1])
                    arguments[word] = Index(buffer.data()) + sent[word] - place[0];
        }
        const Index status = functions[header.function]((const char*)arguments.data(), header.threads);
        for (auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
        std::fwrite(&status, 8, 1, stdout);
        std::fflush(stdout);
    }
}
