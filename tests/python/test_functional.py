import norma_torch
import norma_torch.functional as N
import pytest
import torch
import torch.nn.functional as F
from support import ALL_FORMS, FLOATS, FORMS, TOLERANCE, Kernels, assert_near, draw, last, operations, with_gradients


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_each_form_follows_its_formula_on_the_kernels(name, dtype, device):
    form = FORMS[name]
    tensors = draw(form, dtype, device)
    with Kernels() as calls:
        got = with_gradients(form.ours, tensors)
    assert (calls.forward, calls.backward) == (1, name != "add, only the sum")
    assert all(t.dtype is dtype for t in got)
    assert_near(got, with_gradients(form.reference, [t.double() for t in tensors]), TOLERANCE[dtype])


@pytest.mark.parametrize("name", ALL_FORMS)
def test_gradcheck_of_first_and_second_order(name, device):
    form = ALL_FORMS[name]
    tensors = draw(form, torch.float64, device)
    assert torch.autograd.gradcheck(form.ours, tensors, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(form.ours, tensors, fast_mode=True)


@pytest.mark.parametrize("name", ALL_FORMS)
def test_functorch_falls_back_to_the_same_results(name, device):
    form = ALL_FORMS[name]
    tensors = draw(form, torch.float64, device)
    expected = with_gradients(form.reference, tensors)
    with Kernels() as calls:
        got = with_gradients(lambda *t: torch.func.vjp(form.ours, *t)[0], tensors)
    assert calls.forward == 0
    assert_near(got, expected, 1e-11)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_padding_whose_dy_is_zero_changes_no_gradient(is_recorded, device):
    mask = torch.arange(6, device=device) >= torch.tensor([[6], [3]], device=device)
    values, dy = (torch.randn(2, 4, 6, device=device).masked_fill(mask[:, None], 0) / 100 for _ in range(2))
    weight = torch.randn(4, device=device, requires_grad=True)

    def gradients(padding):
        x = values.masked_fill(mask[:, None], padding).requires_grad_()
        y = N.group_norm(x, 2, weight, padding_mask=mask, activation="silu")
        return torch.autograd.grad(y, (x, weight), dy, create_graph=is_recorded)

    for padding in (torch.nan, torch.inf, 1e38):
        assert all(map(torch.equal, gradients(padding), gradients(0)))


def test_a_weight_that_is_used_twice_has_the_right_second_derivative(device):
    tensors = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in ((3, 8), (8,))]

    def penalty(norm):
        def call(x, w):
            y = norm(norm(x, [8], w), [8], w)
            return torch.autograd.grad(y.sin().sum(), (x, w), create_graph=True)

        return with_gradients(call, tensors)

    assert_near(penalty(N.rms_norm), penalty(F.rms_norm), 1e-11)


@pytest.mark.parametrize("name", ["layer", "rms", "group", "instance", "batch"])
def test_the_third_derivative(name, device):
    form = FORMS[name]
    x, *parameters = draw(form, torch.float64, device)

    def slope(x):
        return torch.autograd.grad(form.ours(x, *parameters).sin().sum(), x, create_graph=True)[0]

    assert torch.autograd.gradgradcheck(slope, [x], fast_mode=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_running_statistics_are_updated_in_a_wide_dtype(dtype, device):
    x = torch.tensor([[300.0], [-300.0]], dtype=dtype, device=device).repeat(2, 3)
    mean, variance = torch.zeros(3, dtype=dtype, device=device), torch.ones(3, dtype=dtype, device=device)
    N.batch_norm(x, mean, variance, training=True)
    assert_near([mean, variance], [torch.zeros(3), torch.full([3], 12000.9, dtype=torch.float64)], TOLERANCE[dtype])


def test_relu_keeps_a_nan(device):
    x = last(torch.randn(2, 4, 3, 5, device=device))
    x[0, 0, 0, 0] = torch.nan
    assert N.batch_norm(x, None, None, training=True, activation="relu")[:, 0].isnan().all()


def test_each_fused_form_is_one_operation_and_saves_one_activation(device):
    x, w, scale = (torch.randn(s, device=device).bfloat16().requires_grad_() for s in ((2, 64, 64), (64,), (2, 1, 64)))
    norm = norma_torch.BatchNorm1d(64, device=device, activation="relu")
    for call in (
        lambda: N.rms_norm(x, 64, w, round_before_weight=True),
        lambda: N.layer_norm(x, 64, scale=scale, shift=scale),
        lambda: norm(x),
    ):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            assert operations(call) == ["norma::norm_forward"]
        assert [t.data_ptr() for t in saved if t.numel() >= x.numel()] == [x.data_ptr()]
    assert norm.num_batches_tracked == 1


def test_lack_of_memory_is_pytorchs_error(gpu):
    with pytest.raises(torch.OutOfMemoryError):
        N.layer_norm(torch.ones(1024, device=gpu).expand(2**28, 1024), 1024)


def test_only_what_needs_a_gradient_gets_one(device):
    for needed in range(3):
        tensors = [torch.randn(shape, device=device) for shape in ((3, 8), (8,), (8,))]
        leaf = tensors[needed].requires_grad_()
        got, expected = (f(tensors[0], [8], *tensors[1:]).sin().sum() for f in (N.layer_norm, F.layer_norm))
        assert_near(torch.autograd.grad(got, leaf), torch.autograd.grad(expected, leaf), 1e-5)


@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_mix_of_dtypes_is_rounded_once(dtype, out_dtype, device):
    x, w, b = torch.randn(5, 8).to(device, dtype), torch.randn(8, device=device), torch.randn(8, device=device).half()
    for ours, reference in (
        (
            lambda x: N.layer_norm(x, 8, w, b, out_dtype=out_dtype),
            lambda x: F.layer_norm(x, [8], w.double(), b.double()),
        ),
        (lambda x: N.l2_norm(x, 0, 0.0, out_dtype=out_dtype), lambda x: F.normalize(x, dim=0)),
    ):
        (y, dx), expected = with_gradients(ours, [x]), with_gradients(reference, [x.double()])
        assert (y.dtype, dx.dtype) == (out_dtype, dtype)
        assert_near([y], expected[:1], max(TOLERANCE[out_dtype], 1e-5))
        assert_near([dx], expected[1:], max(TOLERANCE[dtype], 1e-5))


def test_a_wide_residual_keeps_its_dtype(device):
    x, residual = torch.randn(5, 8, device=device).bfloat16(), torch.randn(5, 8, device=device)
    y, total = N.add_rms_norm(x, residual, 8)
    assert torch.equal(total, x + residual)
    assert torch.equal(y, N.rms_norm(total, 8).bfloat16())


def test_a_branch_scale_may_be_a_vector(device):
    x, residual, factor = (torch.randn(shape, device=device).double() for shape in ((2, 3, 4), (2, 3, 4), 3))

    def joined(factor):
        return N.add_rms_norm(x, residual, 3, branch_scale=factor, dim=1)

    torch.testing.assert_close(joined(factor)[1], residual + factor[:, None] * x)
    assert torch.autograd.gradgradcheck(joined, factor.requires_grad_())


def test_rounding_before_the_weight(device):
    x, w = torch.randn(50, 64, device=device).bfloat16(), torch.randn(64, device=device).bfloat16()
    rounded = N.rms_norm(x, 64)
    assert torch.equal(N.rms_norm(x, 64, w, round_before_weight=True), rounded * w)
    expected = (rounded.float() * (1 + w.float())).bfloat16()
    assert torch.equal(N.rms_norm(x, 64, w, round_before_weight=True, weight_offset=1), expected)
    assert not torch.equal(N.rms_norm(x, 64, w), rounded * w)


def test_hard_input(device):
    x = torch.tensor([[40000.0, 40001, 40002, 40003], [3e38, -3e38, 3e38, -3e38], [1234] * 4], device=device)
    expected = torch.tensor([[-1.3416355, -0.4472118, 0.4472118, 1.3416355], [1, -1, 1, -1], [0] * 4])
    assert_near([N.layer_norm(x, 4)], [expected], 1e-6)
    assert N.weight_norm(torch.zeros(2, 3, device=device), torch.ones(2, 1, device=device)).eq(0).all()


def test_views_give_the_bits_of_their_copies(device):
    memory = torch.randn(1 + 6 * 8, device=device)
    weight = torch.randn(17, device=device)[1::2]
    for x in (memory[1:].view(6, 8), memory[:48].view(8, 6).t(), memory[:8].expand(6, 8)):
        got = with_gradients(lambda x, w: N.rms_norm(x, 8, w), [x, weight])
        copies = [x.clone(memory_format=torch.contiguous_format), weight.contiguous()]
        assert all(map(torch.equal, got, with_gradients(lambda x, w: N.rms_norm(x, 8, w), copies)))


def test_empty_input_gives_zero_gradients(device):
    x, w = torch.randn(3, 0, 8, device=device), torch.randn(8, device=device)
    y, dx, dw = with_gradients(lambda x, w: N.layer_norm(x, 8, w), [x, w])
    assert y.shape == dx.shape == x.shape
    assert dw.eq(0).all()


def test_channels_last_is_kept_and_may_be_changed_in_place(device):
    x = last(torch.randn(2, 4, 3, 5, device=device)).requires_grad_()
    for y in (N.group_norm(x, 2), N.instance_norm(x), N.batch_norm(x, None, None, training=True)):
        assert y.stride() == x.stride() and y._base is None
        assert torch.autograd.grad(y.relu_().sum(), x)[0].stride() == x.stride()
    assert N.layer_norm(x, 4, dim=1).stride() == x.stride()


def test_memory_efficient_saves_the_result_and_not_the_input(device):
    x, saved = torch.randn(64, 256, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = N.rms_norm(x * 2, 256, memory_efficient=True)
    assert [t.data_ptr() for t in saved if t.untyped_storage().nbytes() > 1024] == [y.data_ptr()]


@pytest.mark.parametrize("create_graph", [False, True])
def test_memory_efficient_reports_a_weight_of_zero(create_graph, device):
    x, w = torch.randn(2, 8, device=device), torch.zeros(8, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="turn memory_efficient off"):
        # A GPU reports it at the next backward pass after the kernel has run.
        for _ in range(2):
            loss = N.rms_norm(x, 8, w, memory_efficient=True).sum()
            torch.autograd.grad(loss, w, create_graph=create_graph)[0].cpu()


def test_other_tensors_fall_back_to_pytorch():
    assert N.group_norm(torch.empty(2, 4, 3, device="meta"), 2).shape == (2, 4, 3)
    deep = torch.randn([2] * 9)
    assert_near([N.layer_norm(deep, [2, 2])], [F.layer_norm(deep, [2, 2])], 1e-6)
    rows = [torch.randn(2, 8), torch.randn(3, 8)]
    for layout in (torch.strided, torch.jagged):
        nested = N.layer_norm(torch.nested.nested_tensor(rows, layout=layout), [8], torch.ones(8), torch.zeros(8))
        assert_near(nested.unbind(), [F.layer_norm(x, [8]) for x in rows], 1e-6)

    class Tagged(torch.Tensor):
        pass

    assert type(N.rms_norm(rows[0].as_subclass(Tagged), 8)) is Tagged


X, ONES = torch.ones(2, 4, 3), torch.ones(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: N.layer_norm(X, 3, torch.ones(5)), r"weight has shape \[5\], but normalized_shape is \[3\]"),
        (lambda: N.layer_norm(X, 4), r"normalized_shape is \[4\], but needs to be one or more last axes"),
        (lambda: N.layer_norm(X, 3, eps=-1.0), "eps is -1, but needs to be finite and 0 or more"),
        (lambda: N.layer_norm(X, 3, ONES.to("meta")), "meta is not on the expected device cpu"),
        (lambda: N.rms_norm(X.long(), 3), "x is i64, but needs f64, f32, f16 or bf16"),
        (lambda: N.rms_norm(X.cfloat(), 3), "got a tensor of ComplexFloat"),
        (lambda: N.rms_norm(X, 3, out_dtype=torch.int64), "out_dtype is i64"),
        (lambda: N.rms_norm(X, 3, scale=ONES), r"scale has shape \[3\], but needs x's \[2, 4, 3\]"),
        (lambda: N.rms_norm(X, 3, gate=X[:1]), r"gate has shape \[1, 4, 3\]"),
        (lambda: N.rms_norm(X, 3, gate_first=True), "got gate_first, but that needs a gate"),
        (lambda: N.rms_norm(X, 3, branch_scale=X), "got branch_scale, but that needs a residual"),
        (lambda: N.rms_norm(X, 3, cos=ONES, sin=ONES), "needs an even last size"),
        (lambda: N.rms_norm(X, 3, activation="gelu"), "activation is 'gelu'"),
        (lambda: N.rms_norm(X, 3, scales=X), "unexpected keyword argument 'scales'"),
        (lambda: N.rms_norm(X.half(), 3, ONES[:1], round_before_weight=True), r"weight has shape \[1\]"),
        (lambda: N.add_rms_norm(X, X[:1], 3), r"residual has shape \[1, 4, 3\]"),
        (lambda: N.add_rms_norm(X, None, 3), "residual is None"),
        (lambda: N.l2_norm(X, 3), "axis 3"),
        (lambda: N.weight_norm(X, ONES), r"g has shape \[3\], but v of shape \[2, 4, 3\] needs"),
        (lambda: N.group_norm(X, 3), "got 3 groups, but needs a count that divides the 4 channels"),
        (lambda: N.group_norm(X, 2, padding_mask=torch.ones(2, 3)), r"padding_mask is f32 \[2, 3\], but"),
        (lambda: N.group_norm(X, 2, shift=ONES), r"shift has shape \[3\]"),
        (
            lambda: N.batch_norm(X, None, None, ONES, training=True),
            r"weight has shape \[3\], but the channel count is \[4\]",
        ),
        (lambda: N.batch_norm(X[:1, :, 0], None, None, training=True), "more than one value in a channel"),
        (lambda: N.instance_norm(X, torch.ones(4)), "needs both or neither"),
    ],
)
def test_misuse_gets_a_message(call, message):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        call()
