// A back end for GGML_BACKEND_PATH, whose one device is the RPC server at TEST_RPC_SERVER.
#include <cstdlib>

#include "ggml-rpc.h"

extern "C" ggml_backend_reg_t ggml_backend_init() {
    return ggml_backend_rpc_add_server(std::getenv("TEST_RPC_SERVER"));
}
