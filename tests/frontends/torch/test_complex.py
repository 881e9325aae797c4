"""Complex values between a model's ops, and views as a type of another width."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import fft, nn, randn, view_as_complex, view_as_real
from torch.export import Dim

import tilewright as tw

ROWS = torch.tensor([2, 0, 2])


def written_through_its_parts(a, b):
    a = a.clone()
    a.real.mul_(2)
    a[1] = b[0].conj()
    a.imag[:, 0] = 7
    return a


FUNCTIONS = {
    "arithmetic": lambda a, b: (a * b - 2j) / (b + 1.5) + a.real * b - (3 - a) ** 2,
    "by zero": lambda a, b: a / (b * 0),
    "polar": lambda a, b: torch.polar(a.abs(), b.angle()) + torch.complex(a.imag, b.conj().imag),
    "functions": lambda a, b: a.exp() + b.log() + a.sqrt() * b.sgn() + a.sin() + b.reciprocal() + a**b,
    "from real": lambda a, b: (1j * a.real).exp() + b.imag.to(torch.complex128),
    "products": lambda a, b: torch.einsum("ij,jk->ik", a @ b.mH, F.linear(a, b, b[:, 0])),
    "sums": lambda a, b: a.sum(0) + b.mean() + a.cumsum(1) + torch.linalg.vector_norm(b),
    "movement": lambda a, b: torch.cat([a.T.flip(0), b.real.reshape(4, 3), *F.pad(a, (1, 1)).T.chunk(2)]).roll(1, 0),
    "indexing": lambda a, b: torch.where(a.real > 0, a[ROWS], 1j).index_add(0, ROWS, b).masked_fill(b.imag > 0, 2),
    "comparisons": lambda a, b: torch.stack([a == a.real, a != b, a == a, a.bool(), a.isnan()]),
    "writes": written_through_its_parts,
    "views": lambda a, b: a.view(torch.float32).flip(1).view(torch.complex64) + torch.ones_like(b),
}
TRANSFORMS = {
    "fft": lambda x: fft.fft(x, norm="ortho"),
    "a large prime": lambda x: fft.ifft(x, 67, 1),
    "a long one": lambda x: fft.rfft(x, 400),
    "filtering": lambda x: fft.irfft2(fft.rfft2(x) * fft.fftfreq(6)[:, None], x.shape[1:]),
    "frequencies": lambda x: fft.rfft(x, 8) * fft.rfftfreq(8, 0.1) + fft.fftfreq(5),
    "all dimensions": lambda x: fft.fftshift(fft.fftn(x, norm="forward")),
    "hermitian": lambda x: fft.hfft(fft.ihfft(x, dim=0), 5, 0),
    "stft": lambda x: torch.stft(x.flatten(1), 16, 4, window=torch.hann_window(16), return_complex=True),
}


def as_real(y):
    return view_as_real(y.resolve_conj()) if y.is_complex() else y


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    def function(a, b):
        return as_real(FUNCTIONS[name](view_as_complex(a), view_as_complex(b)))

    assert_matches_torch(function, randn(3, 4, 2), randn(3, 4, 2), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_fourier_transform(name):
    assert_matches_torch(lambda x: as_real(TRANSFORMS[name](x)), randn(3, 6, 9), rtol=1e-4, atol=2e-5)


def test_a_transform_of_any_shape():
    def function(x):
        return fft.irfft(fft.rfft(x, norm="ortho") * 1j)

    program = tw.compile(function, (randn(3, 8),), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    for x in randn(5, 8), randn(2, 12):
        torch.testing.assert_close(program(x), function(x))


class Rotary(nn.Module):
    """As in Llama's reference code."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)
        self.register_buffer("freqs_cis", torch.polar(torch.ones(16, 4), randn(16, 4)))
        self.gain = nn.Parameter(randn(4, dtype=torch.complex64), requires_grad=False)

    def forward(self, x):
        pairs = view_as_complex(self.query(x).reshape(-1, 4, 2))
        return view_as_real(pairs * self.freqs_cis[: x.shape[0]] * self.gain).flatten(1)


def test_complex_weights_are_followed_and_saved(tmp_path):
    program = assert_matches_torch(model := Rotary().requires_grad_(False), x := randn(6, 8))
    model.freqs_cis.mul_(1j)
    torch.testing.assert_close(program(x), model(x))
    model.freqs_cis = model.freqs_cis.conj()
    torch.testing.assert_close(program(x), model(x))
    program.save(tmp_path / "model.tw")
    torch.testing.assert_close(tw.load(tmp_path / "model.tw")(x), model(x))


@pytest.mark.filterwarnings("error:tilewright runs this eagerly")
def test_rotary_embedding_on_a_card_for_any_length_and_under_torch_compile():
    model, x = Rotary().requires_grad_(False), randn(6, 8)
    torch.testing.assert_close(tw.compile(model, x, target="n150", device="sim")(x), model(x), rtol=0.03, atol=0.03)
    any_length = tw.compile(model, (randn(4, 8),), dynamic_shapes=({0: Dim("length", max=15)},))
    for program in any_length, torch.compile(model, backend="tilewright"):
        torch.testing.assert_close(program(x), model(x))


def test_a_step_has_autograds_gradients():
    model, batch = Rotary(), (randn(6, 8), randn(6, 8))
    expected = torch.autograd.grad(F.mse_loss(model(batch[0]), batch[1]), model.query.weight)[0]
    optimizer = torch.optim.SGD(model.query.parameters(), 0.1, momentum=0.5)
    tw.compile_step(model, F.mse_loss, optimizer, batch)(*batch)
    torch.testing.assert_close(optimizer.state[model.query.weight]["momentum_buffer"], expected)


class Turning(Rotary):
    def forward(self, x):
        return self.freqs_cis.mul_(1j).real.sum() + x


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: fft.fft(x).acos().real, r"aten\.acos.*test_complex.py.*for complex values"),
        (lambda x: (x, fft.fft(x)), "view_as_real"),
        (Turning(), "writes a complex tensor"),
    ],
)
def test_what_is_refused(model, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(model, (randn(4),))


@pytest.mark.parametrize("source", [torch.uint8, torch.int16, torch.int64, torch.float32], ids=str)
def test_a_view_as_a_type_of_another_width(source):
    targets = torch.int8, torch.bfloat16, torch.int32, torch.float64
    x = torch.randint(1, 120, (2, 3, 16), dtype=torch.uint8).view(source)
    assert_matches_torch(lambda x: [(-x).view(each) for each in targets], x, rtol=0, atol=0)


def test_a_write_through_a_narrower_view():
    def function(x):
        before = x.view(torch.int16) + 1
        x.view(torch.uint8)[:, 1::4] = 255
        return before, (x > 0).view(torch.int32), (x & 1).view(torch.bool)

    assert_matches_torch(function, torch.arange(-4, 4, dtype=torch.int32).reshape(2, 4))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 37, 67, 134, 400, 1024, 3 * 4096 * 4, 61 * 61 * 2])
def test_transforms_of_every_kind_of_length(size):
    def both_ways(x, y):
        z = torch.complex(x, y)
        spectra = torch.fft.rfft(x), torch.fft.fft(z), torch.fft.ifft(z)
        return *map(torch.view_as_real, spectra), torch.fft.irfft(z, size)

    x, y = torch.randn(2, 3, size, dtype=torch.float64)
    torch.testing.assert_close(tw.compile(both_ways, (x, y))(x, y), both_ways(x, y), rtol=0, atol=1e-10)
