use super::*;

fn read(text: &str) -> String {
    let Address { hosts, login, tls, .. } = parse(text).unwrap();
    let (user, password) = (login.username(), login.password());
    format!("{} {tls} {user:?} {password:?} {}", hosts[0], login.db())
}

#[test]
fn urls_and_connection_strings_name_the_same_server() {
    for text in ["localhost", " localhost:6379, ", "redis://localhost", "REDIS://localhost:6379/"] {
        assert_eq!(read(text), "localhost:6379 false None None 0", "{text}");
    }
    for text in [
        "db:7000,user=shop,password=a://b=,defaultDatabase=3,abortConnect=False",
        "PASSWORD = a://b= , DefaultDatabase=3, ssl=FALSE, User=shop, db:7000",
        "redis://shop:a%3A%2F%2Fb%3D@db:7000/3",
    ] {
        assert_eq!(read(text), r#"db:7000 false Some("shop") Some("a://b=") 3"#, "{text}");
    }
    assert!(read("[::1]:7000").contains("::1"));
}

#[test]
fn ssl_uses_its_own_port_or_names_the_feature() {
    let text = "shop.example,password=pw,ssl=True,abortConnect=False";
    if cfg!(feature = "tls") {
        assert_eq!(read(text), r#"shop.example:6380 true None Some("pw") 0"#);
    } else {
        assert!(parse(text).err().unwrap().to_string().contains("`tls`"));
    }
}

#[test]
fn errors_name_the_cause_and_never_the_password() {
    for (text, cause) in [
        ("db,password=hunter2,proxy=Squid", "`proxy`"),
        ("db,password=hunter2,$EVALSHA=run", "`$EVALSHA`"),
        ("db,password=hunter2,colour=red", "`colour`"),
        ("db,password=hunter2,ssl=hunter2", "`ssl`"),
        ("db,password=hunter2,defaultDatabase=-1", "`defaultDatabase`"),
        ("db,password=a,hunter2!", "comma"),
        ("db,password=a,hunter2=", "comma"),
        ("db,password=a,tail==", "comma"),
        ("password=hunter2", "host[:port]"),
        ("db:99999,password=hunter2", "host[:port]"),
        ("redis://:hunter2@db:port", "redis://"),
        ("", "host[:port]"),
    ] {
        let error = parse(text).err().unwrap();
        let shown = format!("{error} {error:?}");
        assert!(shown.contains(cause) && !shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn azures_hosts_get_tls_unless_it_is_turned_off() {
    for (text, tls) in [
        ("shop.westeurope.redis.azure.net:10000", true),
        ("SHOP.Redis.Cache.Windows.Net:6380", true),
        ("shop.redis.cache.sovcloud-api.de:6380", true),
        ("shop.redis.sovcloud-api.fr:10000", true),
        ("10.0.0.4:10000,defaults=amr", true),
        ("shop.redis.cache.windows.net:6379", false),
        ("shop.redis.cache.windows.net:6380,ssl=no", false),
        ("shop.redis.azure.net.example:6380", false),
    ] {
        match parse(text) {
            Ok(address) => assert_eq!(address.tls, tls, "{text}"),
            Err(error) => assert!(tls && error.to_string().contains("`tls`"), "{text}"),
        }
    }
}
