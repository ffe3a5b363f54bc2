// A bundle's model, on whichever runtime is linked in: tensorrt.cpp or onnxruntime.cpp.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

struct TensorSpec {
    std::string name;
    std::vector<int64_t> shape;

    size_t count() const {
        size_t product = 1;
        for (int64_t size : shape) product *= size;
        return product;
    }
};

class Model {
public:
    virtual ~Model() = default;
    // Returns the memory to write the next frame into.
    virtual uint8_t* input() = 0;
    // Runs the model on that frame. The result is valid until the next run.
    virtual const float* run() = 0;
};

std::unique_ptr<Model> load_model(const std::filesystem::path& bundle, const TensorSpec& input, const TensorSpec& output);
