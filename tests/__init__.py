import os

# Most tests compare exact fp32 numbers, and a GPU would run them in bf16. `make gpu-check` sets this.
if not os.environ.get("OPID_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
