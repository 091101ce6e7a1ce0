//! URLs and certificates, each tried with `psql` too.

use std::{fs, process::Command};

use letta_agent::postgres::PostgresStore;

use crate::{
    cluster::{Cluster, programs},
    own_server::own_cluster,
};

/// Certificates as PostgreSQL's manual makes them, most with no extensions and so of version 1.
const CERTIFY: &str = r#"
    set -e
    key="-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    own() { openssl req -x509 $key -days 2 -subj "/CN=$2" -keyout $1.key -out $1.crt; }
    issue() {
        name=$1 subject=$2 issuer=$3; shift 3
        openssl req -new $key -subj "/CN=$subject" -keyout $name.key -out $name.csr
        openssl x509 -req -in $name.csr -days 2 -CA $issuer.crt -CAkey $issuer.key \
            -CAcreateserial -out $name.crt "$@"
    }
    echo 'basicConstraints=critical,CA:TRUE' >authority.ext
    echo 'basicConstraints=CA:FALSE' >leaf.ext
    echo 'subjectAltName=DNS:elsewhere' >named.ext
    own root root; own impostor root; own own localhost
    issue middle middle root -extfile authority.ext
    issue common localhost root -extfile leaf.ext
    issue named localhost root -extfile named.ext
    issue chained localhost middle; cat middle.crt >>chained.crt
    issue forged localhost common; cat common.crt >>forged.crt
    issue expired localhost root -days -1
    issue client service root
    openssl pkey -in client.key -outform DER -out client.der
    openssl pkey -in client.key -aes128 -passout pass:word -out locked.key
    key="-newkey rsa:2048 -nodes"; issue plain localhost root
    printf '[ca]\ndefault_ca=it\n[it]\ndatabase=index\ncrlnumber=number\ndefault_md=sha256\n' >ca.cnf
    : >index; echo 01 >number
    ca="openssl ca -config ca.cnf -cert root.crt -keyfile root.key -crldays 2"
    $ca -gencrl -out none.crl; $ca -revoke common.crt; $ca -gencrl -out common.crl
    mkdir lists; cp common.crl lists; openssl rehash lists
    chmod 600 *.key client.der
"#;

/// Restarts the server with a certificate, and one way to log in.
async fn serve(cluster: &mut Cluster, certificate: &str, login: &str) {
    for end in ["crt", "key"] {
        let content = fs::read(cluster.dir().join(format!("{certificate}.{end}"))).unwrap();
        cluster.write(&format!("data/server.{end}"), &content);
    }
    let lines = format!("host template1 all 127.0.0.1/32 trust\n{login}\n");
    cluster.write("data/pg_hba.conf", lines.as_bytes());
    cluster.crash();
    cluster.resume().await;
}

/// `@` stands for the directory of the certificates.
fn url(cluster: &Cluster, host: &str, query: &str) -> String {
    let query = query.replace('@', &format!("{}/", cluster.dir().display()));
    format!("{}?{query}", cluster.url().replace("127.0.0.1", host))
}

async fn expect(cluster: &Cluster, host: &str, cases: &[(&str, bool)]) {
    for &(query, connects) in cases {
        let url = url(cluster, host, query);
        let beside_server = programs().map(|dir| dir.join("psql")).filter(|psql| psql.exists());
        let mut psql = Command::new(beside_server.unwrap_or("psql".into()));
        let psql =
            psql.args(["-Xw", "-c", "SELECT", &url]).env("HOME", cluster.dir()).output().unwrap();
        let said = String::from_utf8_lossy(&psql.stderr);
        assert_eq!(psql.status.success(), connects, "psql on {host} with {query}: {said}");
        let store = PostgresStore::connect(url).await;
        assert_eq!(store.is_ok(), connects, "{host} with {query}: {store:?}");
    }
}

#[tokio::test]
async fn it_connects_where_psql_does() {
    let Some(mut cluster) = own_cluster().await else { return };
    let made =
        Command::new("sh").args(["-c", CERTIFY]).current_dir(cluster.dir()).output().unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    expect(&cluster, "localhost", &[("ssl=true", false), ("gssencmode=disable", true)]).await;
    cluster.write("data/root.crt", &fs::read(cluster.dir().join("root.crt")).unwrap());
    cluster.configure("ssl = on\nssl_ca_file = 'root.crt'");
    const TLS_ONLY: &str = "hostssl all all 127.0.0.1/32 scram-sha-256";
    const FULL: &str = "sslmode=verify-full&sslrootcert=@root.crt";
    const ISSUER: &str = "sslmode=verify-ca&sslrootcert=@root.crt";

    for (certificate, issued, named) in [
        ("plain", true, true),
        ("chained", true, true),
        ("common", true, true),
        ("named", true, false),
        ("forged", false, false),
        ("expired", false, false),
    ] {
        eprintln!("The server's certificate is {certificate}.");
        serve(&mut cluster, certificate, TLS_ONLY).await;
        let cases = [
            ("", true),
            ("ssl=true&ssl_max_protocol_version=TLSv1.2&channel_binding=require", true),
            (ISSUER, issued),
            (FULL, named),
            ("sslmode=verify-ca&sslrootcert=@impostor.crt", false),
        ];
        expect(&cluster, "localhost", &cases).await;
        expect(&cluster, "127.0.0.1", &[(ISSUER, issued), (FULL, false)]).await;
    }

    serve(&mut cluster, "common", TLS_ONLY).await;
    let revoking = ["sslcrl=@none.crl", "sslcrl=@common.crl", "sslcrldir=@lists"];
    let [none, file, dir] = revoking.map(|list| format!("{FULL}&{list}"));
    expect(&cluster, "localhost", &[(&none, true), (&file, false), (&dir, false)]).await;
    expect(
        &cluster,
        "",
        &[
            ("hostaddr=127.0.0.1&ssl=true", true),
            ("host=/nowhere&hostaddr=127.0.0.1&sslmode=require", true),
            ("host=localhost&sslmode=allow", true),
        ],
    )
    .await;

    serve(&mut cluster, "own", "hostssl all all 127.0.0.1/32 cert").await;
    let cases = [
        ("sslcert=@client.crt&sslkey=@client.key", true),
        ("sslcert=@client.crt&sslkey=@client.der&sslmode=verify-full&sslrootcert=@own.crt", true),
        ("sslcert=@client.crt&sslkey=@client.key&sslmode=verify-ca&sslrootcert=@root.crt", false),
        ("sslcert=@own.crt&sslkey=@own.key", false),
        ("sslmode=require", false),
    ];
    expect(&cluster, "localhost", &cases).await;
    for (query, words) in [
        ("sslcert=@client.crt&sslkey=@own.key", "name a pair"),
        ("sslcert=@client.crt&sslkey=@locked.key&sslpassword=word", "openssl pkey"),
        ("sslcert=@missing.crt", "correct `sslcert`"),
    ] {
        let error = PostgresStore::connect(url(&cluster, "localhost", query)).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }

    serve(&mut cluster, "plain", "hostnossl all all 127.0.0.1/32 scram-sha-256").await;
    expect(&cluster, "localhost", &[("", true), ("sslmode=allow", true), ("ssl=true", false)])
        .await;
    // What went wrong in plain text is told, and not that TLS was turned away.
    let wrong = url(&cluster, "localhost", "password=wrong");
    let error = PostgresStore::connect(wrong).await.unwrap_err();
    assert!(error.to_string().contains("password authentication failed"), "{error}");
}
