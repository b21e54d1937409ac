"""Features are those of their sources, for pictures of any shape."""

import numpy as np
import pytest
import torch

from bench.regimes import relative_error
from fastmmd.features import Extractor

Image = pytest.importorskip("PIL.Image")
transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
transforms = pytest.importorskip("torchvision.transforms")
SHAPES = [(32, 32), (256, 512), (218, 178), (700, 600)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for index, shape in enumerate(SHAPES):
        Image.fromarray(draw.integers(256, size=(*shape, 3), dtype=np.uint8)).save(folder / f"{index}.png")
    return sorted(folder.iterdir())


@torch.no_grad()
def assert_like_source(extractor, files, source, cropped):
    found = extractor.extract(files)
    assert found.origin.cropped == cropped and ("crops" in str(found.origin)) == cropped
    for row, file in zip(found.rows, files, strict=True):
        picture = Image.open(file)
        assert relative_error(row, source(picture).flatten()) < 1e-5
        assert relative_error(extractor(torch.from_numpy(np.array(picture))[None])[0], row) < 1e-5


def as_in_dgm_eval(picture):
    square = transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC)(picture)
    return transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(transforms.ToTensor()(square))[
        None
    ]


def test_dinov2_sees_whole_pictures(files, tiny_dinov2):
    model = transformers.AutoModel.from_pretrained(tiny_dinov2)
    extractor = Extractor("dinov2", model=tiny_dinov2)
    assert_like_source(extractor, files, lambda picture: model(as_in_dgm_eval(picture)).pooler_output, False)


def test_the_large_dinov2_scales_its_positions_as_its_makers_do(files, tmp_path):
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.2}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, image_size=518, patch_size=14)).eval()
    model.save_pretrained(tmp_path)
    positions = model.embeddings.position_embeddings
    grid = positions[0, 1:].T.reshape(1, 12, 37, 37)
    grid = torch.nn.functional.interpolate(grid, scale_factor=16.1 / 37, mode="bicubic")
    scaled = torch.cat([positions[0, :1], grid.reshape(12, 256).T])
    model.embeddings.interpolate_pos_encoding = lambda *unused, **options: scaled
    extractor = Extractor("dinov2-large", model=str(tmp_path))
    assert_like_source(extractor, files, lambda picture: model(as_in_dgm_eval(picture)).pooler_output, False)


def test_inception_gets_the_pictures_as_they_are(files, stand_in_inception):
    from torch_fidelity import utils

    model = utils.create_feature_extractor("inception-v3-compat", ["2048"])
    to_bytes = transforms.PILToTensor()
    assert_like_source(
        Extractor("inception"), files, lambda picture: model(to_bytes(picture)[None])[0], False
    )


def test_a_model_of_transformers_has_its_own_preprocessing(files, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[6], depths=[1], layer_type="basic")
    (model := transformers.ResNetModel(config).eval()).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 16}).save_pretrained(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)

    def source(picture):
        return model(**processor(picture, return_tensors="pt")).pooler_output

    assert_like_source(Extractor(str(tmp_path)), files, source, True)


def test_so_has_a_model_of_timm(files, tiny_resnet):
    model = timm.create_model(f"local-dir:{tiny_resnet}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    whole = Extractor("inception", model=tiny_resnet).extract(files)
    torch.testing.assert_close(whole.logits, model.get_classifier()(whole.rows))
    assert not whole.origin.cropped
    model.reset_classifier(0)
    assert_like_source(Extractor(tiny_resnet), files, lambda picture: model(prepare(picture)[None]), True)


def test_the_cache_follows_the_pictures_and_the_preprocessing(tiny_dinov2, tmp_path, monkeypatch):
    def cached():
        Extractor("dinov2", model=tiny_dinov2).extract([tmp_path / "a.png"])
        return len(list((tmp_path / "cache").iterdir()))

    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    assert (cached(), cached()) == (1, 1)
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "a.png")
    assert cached() == 2
    monkeypatch.setattr("fastmmd.features.PREPROCESSING_VERSION", 0)
    assert cached() == 3


def test_every_page_of_a_file_gets_a_row(tiny_dinov2, tmp_path):
    pages = torch.randint(256, (40, 8, 8, 1), dtype=torch.uint8)
    first, *others = (Image.fromarray(page[..., 0].numpy()) for page in pages)
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    extractor = Extractor("dinov2", model=tiny_dinov2)
    found = extractor.extract([tmp_path / "stack.tif"])
    torch.testing.assert_close(found.rows, extractor(pages))
    assert found.places == [0] * 40
