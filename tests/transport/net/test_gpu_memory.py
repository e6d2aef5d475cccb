"""GPU memory through real UCX with its CUDA module, over the simulated driver.

TEST_UCX_WITH_CUDA names the lib folder of such a UCX, as conda-forge's is.
"""

# Labels: long

import os

from programs import BUILD, SIMULATED_GPU, ProgramTest, main, run_job


def two_nodes(command, **settings):
    folders = f"{SIMULATED_GPU['LD_LIBRARY_PATH']}:{os.environ['TEST_UCX_WITH_CUDA']}"
    common = {"LD_LIBRARY_PATH": folders, "RLX_GPUDIRECT": "1", **settings}
    return run_job(command, [{**common, "RLX_HOSTID": node} for node in "ab"])


class CudaModuleTest(ProgramTest):
    def test_slices_go_from_gpu_memory_to_gpu_memory(self):
        for result in two_nodes([BUILD / "tests" / "transport" / "net" / "net_gpu_memory"]):
            self.assertEqual(result.status, 0, result.out + result.err)

    def test_rlx_refuses_a_ucx_that_would_copy(self):
        first, second = two_nodes([BUILD / "bin" / "rlx-info", "--check"], RLX_NET="ucx")
        self.assertEqual((first.status, second.status), (0, 0), first.err + second.err)
        self.assertIn("GPUDirect RDMA: off, as UCX registers GPU memory with no RDMA", first.out)
        self.assertEqual((second.out, second.err, first.err.count("\n")), ("", "", 1), first.err)


main(needs="TEST_UCX_WITH_CUDA", absent="TEST_UCX_WITH_CUDA names no UCX with the CUDA module")
