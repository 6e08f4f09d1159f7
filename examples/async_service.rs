//! A tokio server that hands out blobs by name, and eight clients that use it at once.

use std::error::Error;

use multirail::{Bytes, Device, ErrorKind, Handle, Listener, Receiver, Runtime};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

const BLOB_MAX: usize = 16 << 20;

/// Stands in for a store of model weights.
fn blob(name: &[u8]) -> Bytes {
    name.repeat(20_000 * name.len()).into()
}

async fn serve(device: Device, listener: Listener) -> Outcome {
    loop {
        let requests = listener.accept().await?;
        tokio::spawn(answer(device.clone(), requests));
    }
}

/// Streams go one way, so a client first says where its replies should go.
async fn answer(device: Device, requests: Receiver) -> Outcome {
    let replies = device.connect(&Handle::from_bytes(&requests.recv_bytes(Handle::LEN).await?)?).await?;
    loop {
        match requests.recv_bytes(256).await {
            Ok(name) => replies.send_bytes(blob(&name)).await?,
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            Err(error) => return Err(error.into()),
        };
    }
}

async fn client(device: Device, server: Handle, number: usize) -> Outcome {
    let (requests, listener) = (device.connect(&server).await?, device.listen()?);
    requests.send_bytes(listener.handle().to_bytes().to_vec()).await?;
    let replies = listener.accept().await?;
    for layer in 0..4 {
        let name = requests.send_bytes(format!("layer-{number}-{layer}")).await?;
        assert!(replies.recv_bytes(BLOB_MAX).await? == blob(&name));
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Outcome {
    let runtime = || Runtime::builder().set("transport.interfaces", "lo").build();
    let (server, clients) = (runtime()?, runtime()?);
    let listener = server.devices()[0].listen()?;
    // As text, a handle fits a service registry or a command line.
    let handle = listener.handle().to_string();
    tokio::spawn(serve(server.devices()[0].clone(), listener));

    let mut tasks = Vec::new();
    for number in 0..8 {
        tasks.push(tokio::spawn(client(clients.devices()[0].clone(), handle.parse()?, number)));
    }
    for task in tasks {
        task.await??;
    }
    println!("8 clients fetched 4 blobs each, and every byte is right");
    Ok(())
}
