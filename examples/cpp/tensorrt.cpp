// Runs a bundle's model.engine, which `deploykit build` or trtexec.sh has written on this device.
#include <NvInfer.h>
#include <NvInferPlugin.h>
#include <cuda_runtime_api.h>

#include <fstream>
#include <iostream>
#include <iterator>

#include "model.h"

namespace {

struct Logger : nvinfer1::ILogger {
    void log(Severity severity, const char* message) noexcept override {
        if (severity <= Severity::kWARNING) std::cerr << message << std::endl;
    }
} logger;

void require(bool is_done, const char* problem) {
    if (!is_done) throw std::runtime_error(problem);
}

void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

// Pinned memory on the host, and as much on the GPU.
struct Buffer {
    explicit Buffer(size_t size) : bytes(size) {
        check(cudaMallocHost(&host, bytes));
        check(cudaMalloc(&device, bytes));
    }
    Buffer(const Buffer&) = delete;
    ~Buffer() {
        cudaFreeHost(host);
        cudaFree(device);
    }

    size_t bytes;
    void* host = nullptr;
    void* device = nullptr;
};

class EngineModel : public Model {
public:
    EngineModel(const std::filesystem::path& path, const TensorSpec& input, const TensorSpec& output)
        : frame_(input.count()), rows_(output.count() * sizeof(float)) {
        std::ifstream file(path, std::ios::binary);
        require(file.good(), "The bundle has no model.engine. Run `deploykit build` on it.");
        std::vector<char> plan(std::istreambuf_iterator<char>(file), {});
        initLibNvInferPlugins(&logger, "");
        runtime_.reset(nvinfer1::createInferRuntime(logger));
        require(runtime_ != nullptr, "TensorRT cannot start.");
        engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
        require(engine_ != nullptr, "TensorRT cannot load the engine. Build it on this device.");
        context_.reset(engine_->createExecutionContext());
        require(context_ != nullptr, "TensorRT cannot run the engine. Close programs that hold memory.");

        nvinfer1::Dims4 shape(input.shape[0], input.shape[1], input.shape[2], input.shape[3]);
        bool is_bound = context_->setInputShape(input.name.c_str(), shape) &&
                        context_->setTensorAddress(input.name.c_str(), frame_.device) &&
                        context_->setTensorAddress(output.name.c_str(), rows_.device);
        require(is_bound, "The engine was not built from this bundle.");
    }

    uint8_t* input() override { return static_cast<uint8_t*>(frame_.host); }

    const float* run() override {
        check(cudaMemcpyAsync(frame_.device, frame_.host, frame_.bytes, cudaMemcpyHostToDevice, cudaStreamPerThread));
        require(context_->enqueueV3(cudaStreamPerThread), "TensorRT failed to run the engine.");
        check(cudaMemcpyAsync(rows_.host, rows_.device, rows_.bytes, cudaMemcpyDeviceToHost, cudaStreamPerThread));
        check(cudaStreamSynchronize(cudaStreamPerThread));
        return static_cast<const float*>(rows_.host);
    }

private:
    Buffer frame_;
    Buffer rows_;
    // Members are destroyed from the last to the first, which is the order that TensorRT needs.
    std::unique_ptr<nvinfer1::IRuntime> runtime_;
    std::unique_ptr<nvinfer1::ICudaEngine> engine_;
    std::unique_ptr<nvinfer1::IExecutionContext> context_;
};

}  // namespace

std::unique_ptr<Model> load_model(const std::filesystem::path& bundle, const TensorSpec& input, const TensorSpec& output) {
    return std::make_unique<EngineModel>(bundle / "model.engine", input, output);
}
