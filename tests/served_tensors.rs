//! A safetensors file from the real `serve`, read as tensors.

#[allow(dead_code)]
mod cli_support;

use batch_transport::tensors::{Dtype, Tensor};
use batch_transport::{Bootstrap, Config, Request, open};
use cli_support::Folder;
use safetensors::tensor::TensorView;

#[test]
fn a_column_of_a_served_file_is_fetched_alone() {
    let folder = Folder::new();
    let bytes = Vec::from_iter((0..1_000_000_u32).flat_map(u32::to_le_bytes));
    let matrix = TensorView::new(Dtype::U32, vec![1000, 1000], &bytes).unwrap();
    safetensors::serialize_to_file([("matrix", matrix)], None, &folder.path("model")).unwrap();
    let mut serve = folder.command("serve --address-file addr model");
    let _server = folder.await_server(&mut serve);

    let config = Config { backend: "socket".into(), ..Config::default() };
    let reader = open(config, Bootstrap::manual(1)).unwrap();
    let address = std::fs::read_to_string(folder.path("addr")).unwrap();
    reader.connect(0.into(), &address.parse().unwrap()).unwrap();
    let snapshot = reader.hold_tensors([Request::new(0, "model")]).wait().unwrap();
    let wanted = Tensor::whole("matrix", Dtype::U32, [1000, 1000]).shard([0, 7], [1000, 1]);
    let mut column = [0; 4000];
    snapshot.load(&[wanted], &mut [&mut column]).unwrap();

    assert!(column.into_iter().eq((0..1000_u32).flat_map(|row| (1000 * row + 7).to_le_bytes())));
    assert!((4000..4200).contains(&reader.stats().total.socket_bytes));
}
